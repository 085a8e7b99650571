"""Redis: where it is (link), its protocol (connection), calls (channel), and operations (store)."""
