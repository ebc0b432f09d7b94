"""What sets each family of models apart: its config, tensor names and positions."""
