"""What our families share: their interface, the model recipe, and putting its parts on a device."""
