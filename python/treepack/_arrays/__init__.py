"""What all array libraries share: `library` has their interface, and `lookup` finds them."""
