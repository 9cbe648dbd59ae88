"""Job scripts and their configs: `linting` checks them, and `writing` generates them.

Each subpackage imports only those before it: shell, batch, configs, launchers, programs, rules.
"""
