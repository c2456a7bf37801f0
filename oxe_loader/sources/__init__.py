"""Dataset formats, behind the protocol in `protocol.py`."""
