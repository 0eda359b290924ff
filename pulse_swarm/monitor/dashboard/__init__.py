"""The dashboard. `collector` builds a `SwarmView`, and `server` serves it as a page, as JSON and as metrics."""
