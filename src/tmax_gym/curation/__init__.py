"""Find out whether tasks are sound, by running them."""
