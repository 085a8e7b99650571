"""What a quota's usage went on, such as days, keys and models. It is kept beside the ledger."""
