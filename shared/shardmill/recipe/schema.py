"""The recipe's JSON Schema, for editors. `docs/generate.py` writes it from the models."""

from pathlib import Path

SCHEMA_FILE = Path(__file__).with_name("recipe.schema.json")
