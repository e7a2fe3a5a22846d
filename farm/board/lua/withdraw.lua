-- A coordinator gives up tickets that wait. Returns those that it is rid of. A ticket that a worker has
-- claimed or finished meanwhile is not among them, so the build still hears how it ends.
if not is_open(arg.build) then return {} end
local WANT = 'want:' .. arg.build

local withdrawn = {}
for _, id in ipairs(arg.tickets) do
  if call('HEXISTS', ticket_key(id), WANT) == 1 and call('HEXISTS', ticket_key(id), 'token') == 0 then
    -- Remembered, so that a call whose answer was lost can be repeated.
    call('HSET', build_key(arg.build), 'withdrawn:' .. id, 1)
    drop_want(id, arg.build)
  end
  if call('HEXISTS', build_key(arg.build), 'withdrawn:' .. id) == 1 then withdrawn[#withdrawn + 1] = id end
end
-- No worker reads this queue, so nobody else would clear it.
find_head({ name = arg.build .. ' ' .. arg.needs, build = arg.build, needs_text = arg.needs })
return withdrawn
