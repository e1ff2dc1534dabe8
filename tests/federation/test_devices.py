"""Sites on different devices share a round. `make test-gpu` runs this on real cards."""

import numpy as np
import pytest

from fl_client import available_devices
from tests.federation import models
from tests.federation.test_pooled import JOB


@pytest.mark.parametrize("framework", ["torch", "keras"])
@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_a_gpu_site_and_cpu_sites_give_what_cpu_sites_give(lab, framework, kind):
    pytest.importorskip(framework)
    if not getattr(available_devices(framework), kind):
        pytest.skip(f"{framework} finds no {kind} device")
    device, factory = {"cuda": "cuda:0", "mps": "mps"}[kind], f"{models.__file__}:{framework}_site"
    lab.start_server()
    for job, devices in {"mixed": ["cpu", device, "cpu"], "plain": ["cpu"] * 3}.items():
        lab.submit(JOB | {"name": job})
        sites = [
            lab.start_site(name, factory, device=own)
            for name, own in zip(models.SIZES, devices, strict=True)
        ]
        lab.finish(job)
        assert [site.exit_status() for site in sites] == [0, 0, 0]
        assert [site["device"] for site in lab.get("/v1/clients")] == devices
        assert bool(lab.site("b")["peak_memory"]) == (job == "mixed")
    for name, array in lab.model("mixed").items():
        np.testing.assert_allclose(array, lab.model("plain")[name], atol=1e-4)


def test_a_site_on_a_second_device_shares_a_round():
    pytest.importorskip("torch")
    from fl_sim import simulate

    job, seen = JOB | {"clients": {"names": list(models.SIZES), "min": 3}}, set()

    def mixed(context):
        task = models.torch_site(context)
        move = task.to
        task.to = lambda _: move("lazy" if context.name == "b" else "cpu")
        seen.add(task)
        return task

    options = {"workers": 1, "device": "cpu", "progress": False}
    result, plain = simulate(job, mixed, **options), simulate(job, models.torch_site, **options)
    assert {next(task.model.parameters()).device.type for task in seen} == {"cpu", "lazy"}
    for name, array in result.weights.items():
        np.testing.assert_allclose(array, plain.weights[name], atol=1e-5)
