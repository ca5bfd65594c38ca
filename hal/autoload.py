"""Imports torch so that a vendor's extension which cannot load does not take `import hal` down with it.

`import torch` ends by loading every installed extension, and raises if one fails, as torch-npu does without CANN. Here
they are loaded afterwards instead. The vendor's backend then says what is missing.
"""

import importlib
import importlib.metadata
import logging
import os
import sys

SWITCH = "TORCH_DEVICE_BACKEND_AUTOLOAD"


def _import_torch() -> None:
    os.environ[SWITCH] = "0"
    try:
        importlib.import_module("torch")
    finally:
        del os.environ[SWITCH]
    for extension in importlib.metadata.entry_points(group="torch.backends"):
        try:
            extension.load()()
        except Exception as error:
            os.environ[SWITCH] = "0"  # or child processes could not import torch
            logging.getLogger("hal").warning("torch's extension %s did not load: %s", extension.name, error)


if "torch" not in sys.modules and SWITCH not in os.environ:
    _import_torch()
