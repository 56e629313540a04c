"""All of `satlab distill`. The command line finds it by name, and nothing imports it."""
