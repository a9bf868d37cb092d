"""The experiment file and other user settings, validated into typed values."""
