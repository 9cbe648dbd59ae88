"""Packs: a whole environment as one file. `envkit/locks/pack_file.py` describes the format."""
