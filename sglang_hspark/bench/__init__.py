"""`hspark bench`: the same requests on several servers, timed and compared."""
