"""Where chunk KV is kept between requests, and under which keys."""
