"""From files to items: buckets, frame windows and captions."""
