"""Turn an exported model into a folder for `PeftModel.from_pretrained`. It needs no fedlane."""

import argparse
from pathlib import Path

from language_model import build_model
from safetensors.torch import load_file

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("export", type=Path, help="the folder that `fl-server export` wrote")
parser.add_argument("out", type=Path)
arguments = parser.parse_args()

model = build_model()
model.load_state_dict(model.state_dict() | load_file(arguments.export / "model.safetensors"))
model.save_pretrained(arguments.out)
print(f"Wrote {arguments.out}.")
