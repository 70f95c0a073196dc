"""What an operator does to cells: looks at them, drains them and upgrades them."""
