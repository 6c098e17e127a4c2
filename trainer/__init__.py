"""All that loads a model. No Django; `config`, `events`, `presets`, `hub` and `process` need no torch."""
