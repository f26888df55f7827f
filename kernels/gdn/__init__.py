"""SANA-WM's gated delta net (GDN) scan, in several forms."""
