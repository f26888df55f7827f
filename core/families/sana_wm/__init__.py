"""SANA-WM: a picture, a prompt and a camera path become a walk through that scene."""
