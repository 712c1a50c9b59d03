"""The operations that decide speed and memory. They know layouts and meshes, and nothing of objectives."""
