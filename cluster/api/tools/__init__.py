"""Tool calls: each model's way of writing them, on the way in and on the way out."""
