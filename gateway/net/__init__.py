"""What the connections on both sides share: writes, deadlines and descriptors."""
