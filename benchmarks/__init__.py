"""Speed and precision measurements. They print tables, and no test depends on them."""
