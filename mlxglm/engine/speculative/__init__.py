"""Speculative decoding, with drafts from the MTP head or from n-gram lookup."""
