-- A coordinator leaves. Returns 1 while tickets remain to be dropped.
if is_open(arg.build) then close(arg.build) end
return drop_unwanted() and 1 or 0
