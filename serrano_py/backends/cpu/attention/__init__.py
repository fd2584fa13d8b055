"""Fused attention, with one kernel for prefill and one for decoding."""
