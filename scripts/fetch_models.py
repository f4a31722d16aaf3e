"""Put the real models that the tests load into the Hub's cache. Tests reach no network."""

from huggingface_hub import snapshot_download

NAMES = "timm/resnet18.a1_in1k", "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2"

for name in NAMES:
    snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"])
