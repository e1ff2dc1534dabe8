"""Tune a language model with LoRA on this site's own text."""

from language_model import build_model, load_blocks

from fl_client import Context, TorchTask


class LanguageTask(TorchTask):
    def compute_loss(self, batch):
        return self.model(**batch).loss


def make_task(context: Context, text: str) -> TorchTask:
    train_data, val_data = load_blocks(context.root / text)
    # The frozen base stays here. The sites compare its hash, and send only the adapter.
    return LanguageTask(build_model(), None, train_data, val_data, export_frozen=False)
