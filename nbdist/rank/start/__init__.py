"""How a rank starts: its features, and the process that warm ranks are forked from."""
