"""Work on a node itself: the short-lived pods, and what runs in them."""
