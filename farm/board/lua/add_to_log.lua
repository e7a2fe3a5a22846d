-- A worker sends what a running step has printed since it last did, after so many bytes that it has skipped.
if not holds(arg.ticket, arg.token) then return end
local log, start = unpack(call('HMGET', ticket_key(arg.ticket), 'log', 'log_start'))
log, start = log or '', tonumber(start or 0)
if arg.skipped > 0 then log, start = '', start + #log + arg.skipped end
log = log .. arg.text
if #log > 2 * arg.kept then log, start = log:sub(-arg.kept), start + #log - arg.kept end
call('HSET', ticket_key(arg.ticket), 'log', log, 'log_start', string.format('%d', start))
