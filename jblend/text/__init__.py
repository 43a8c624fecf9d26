"""Prompts, chat templates and tokenizing."""
