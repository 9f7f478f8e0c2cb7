"""Put engines, the reference and the judge together, with or without pytest."""
