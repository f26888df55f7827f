"""What the user can ask for. Light to import: the nodes read it at start-up."""
