"""Resumable batch detection."""
