"""Split mode: `fit` feeds the large batch, and one step cuts it up and updates."""
