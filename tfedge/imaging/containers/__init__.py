"""Lists the files inside ZIP archives, Office documents and emails, in memory."""
