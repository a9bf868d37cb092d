"""Choose what to deploy under a load, and verify it on live servers."""
