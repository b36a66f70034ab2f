"""Weights to and from Hugging Face's layout, without PyTorch."""

from ultrajax.inference.huggingface.exporting import export_model
from ultrajax.inference.huggingface.importing import as_run, import_model

__all__ = ["as_run", "export_model", "import_model"]
