"""What leaves this machine: the output folder, its card, and the upload to the Hub."""
