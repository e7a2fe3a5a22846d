-- A coordinator wants nothing new started.
halt(arg.build)
