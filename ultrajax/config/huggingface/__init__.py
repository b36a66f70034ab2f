"""Hugging Face's model classes as tables: their config's keys, and their tensors' names."""
