"""What jblend needs from the machine that it runs on: files, the hub, the clock, hashing and interrupts."""
