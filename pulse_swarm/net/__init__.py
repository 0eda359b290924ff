"""libp2p and the DHT. No other package imports hivemind."""
