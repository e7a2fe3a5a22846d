-- A worker takes the best shard that fits its offer. With no token, it only learns how many wait for it.
-- The cost grows with the number of queues, never with their length.
local offer = arg.offer
local registered = call('HGET', 'farm:workers', offer.worker)
if not registered or call('SISMEMBER', DRAINED, offer.worker) == 1
  or call('HEXISTS', P .. 'quarantine', offer.worker) == 1 then return nil end
local me = cjson.decode(registered)
-- A field of a build's hash: the Needs of the queue that this worker is making room for.
local ROOM = 'room:' .. me.name

local function has(list, wanted)
  for _, item in ipairs(list or {}) do if item == wanted then return true end end
  return false
end

local function meets(worker, needs)
  if worker.protocol ~= arg.protocol or worker.paused ~= '' then return false end
  for _, tag in ipairs(needs.tags or {}) do if not has(worker.tags, tag) then return false end end
  return (needs.cores or 0) <= worker.cores and (needs.devices or 0) <= worker.devices
    and (needs.memory or 0) <= worker.memory
end

local function is_for_another(needs)
  if not has(needs.avoid, me.name) then return false end
  for _, text in ipairs(call('HVALS', 'farm:workers')) do
    local worker = cjson.decode(text)
    if not has(needs.avoid, worker.name) and meets(worker, needs) then return true end
  end
  return false
end

local function suitable_queue(name)
  local build, needs_text = name:match('^(%S+) (.*)$')
  local needs = cjson.decode(needs_text)
  if has(arg.auxiliary_kinds, needs.kind) ~= offer.beside_slots then return end
  if not meets(me, needs) or is_for_another(needs) then return end
  local priority, running, opened, halted, room =
    unpack(call('HMGET', build_key(build), 'priority', 'running', 'opened', 'halted', ROOM))
  -- A halted build still gets its auxiliary steps, such as the lists of completed operators.
  if not priority or (halted and not offer.beside_slots) then return end
  local queue = {
    name = name, build = build, needs_text = needs_text,
    priority = tonumber(priority), running = tonumber(running), opened = tonumber(opened),
    cores = needs.cores or 0, devices = needs.devices or 0, promised = room == needs_text,
  }
  return find_head(queue) and queue or nil
end

-- The order of the queue. Priority comes first. Within one, the build with the fewest running steps is
-- next, which shares the farm equally. Within a build, wide steps go before narrow ones, which would
-- otherwise keep them out, and long before short, so that the build does not end on one long step.
local function goes_before(a, b)
  if a.priority ~= b.priority then return a.priority < b.priority end
  -- Room goes to the queue that it was made for. By the time there is enough, another build would lead.
  if a.promised ~= b.promised then return a.promised end
  if a.running ~= b.running then return a.running < b.running end
  if a.opened ~= b.opened then return a.opened < b.opened end
  if a.devices ~= b.devices then return a.devices > b.devices end
  if a.cores ~= b.cores then return a.cores > b.cores end
  return a.rank > b.rank
end

local function fits(queue)
  -- However large a step is said to be, an idle host tries it.
  if offer.idle then return true end
  local slots = queue.priority == 0 and offer.slots or offer.nightly_slots
  return math.max(1, queue.cores) <= slots and queue.cores <= offer.cores and queue.memory <= offer.memory
end

-- If the best shard does not fit yet, nothing smaller is taken, or it never would. One that waits for a
-- device holds back only the others that want a device.
local function choose(queues)
  local function promise(queue) call('HSET', build_key(queue.build), ROOM, queue.needs_text) end
  local devices_reserved = false
  for _, queue in ipairs(queues) do
    if queue.devices > 0 and (devices_reserved or queue.devices > offer.devices) then
      if not devices_reserved then promise(queue) end
      devices_reserved = true
    elseif fits(queue) then
      return queue
    else
      return promise(queue)
    end
  end
end

local queues, waiting = {}, 0
for _, name in ipairs(call('SMEMBERS', P .. 'queues')) do queues[#queues + 1] = suitable_queue(name) end
table.sort(queues, goes_before)
local best = choose(queues)
if not best then return nil end
if not arg.token then
  for _, queue in ipairs(queues) do waiting = waiting + call('ZCARD', queue.key) end
  return waiting
end

local leases = {}
for _, id in ipairs(best.ids) do
  call('HSET', ticket_key(id), 'token', arg.token, 'worker', me.name)
  call('ZADD', P .. 'leases', now + arg.lease, id)
  local ticket, attempts = unpack(call('HMGET', ticket_key(id), 'ticket', 'attempts'))
  leases[#leases + 1] = '{"ticket":' .. ticket .. ',"attempts":[' .. (attempts or '') .. ']}'
end
call('ZREM', best.key, best.shard)
if best.promised then call('HDEL', build_key(best.build), ROOM) end
begin(best.ids[1], best.build, offer.slot)
return string.format('{"token":"%s","needs":%s,"memory":%.0f,"interactive":%s,"leases":[%s]}',
  arg.token, best.needs_text, best.memory, tostring(best.priority == 0), table.concat(leases, ','))
