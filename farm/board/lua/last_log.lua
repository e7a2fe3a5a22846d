-- The end of a log that a build's journal lacks. It writes nothing.
return call('GET', kept_log_key(arg.build, arg.ticket)) or last_log(arg.ticket)
