-- A worker takes the best shard, tiling key or link that fits its offer. With no token, it only learns whether
-- there is one.
-- The cost grows with the number of queues, never with their length.
local offer = arg.offer
local registered = call('HGET', 'farm:workers', offer.worker)
if not registered then return nil end
local me = cjson.decode(registered)
if arg.token and not offer.beside_slots then note_held(me.name, offer.held) end
-- Even so, a worker finishes the kernels that it has started.
local only_own = offer.only_own or call('SISMEMBER', DRAINED, me.name) == 1
-- A field of a build's hash: the Needs of the queue that this worker is making room for.
local ROOM = 'room:' .. me.name
-- The kinds of queue. Own work is the keys and links of this worker's kernels.
local SHARDS, OWN, OTHERS_KEYS = 1, 2, 3
local BATCHES_TRIED = 8

local function meets(worker, needs)
  if worker.protocol ~= arg.protocol or worker.paused ~= '' then return false end
  for _, tag in ipairs(needs.tags or {}) do if not has(worker.tags, tag) then return false end end
  return (needs.cores or 0) <= worker.cores and (needs.devices or 0) <= worker.devices
    and (needs.memory or 0) <= worker.memory
end

local function is_quarantined(worker, needs)
  for toolkit in pairs(worker.quarantines) do
    if has(needs.tags, 'toolkit:' .. toolkit) or has(needs.tags, 'release:' .. toolkit:match('[^+]*')) then return true end
  end
  return false
end

local function another_can_take(needs, avoid)
  for _, name in ipairs(call('ZRANGEBYSCORE', 'farm:worker-expiry', now, '+inf')) do
    local worker = cjson.decode(call('HGET', 'farm:workers', name) or '{}')
    if not has(avoid, name) and meets(worker, needs) and not is_quarantined(worker, needs) then return true end
  end
  return false
end

-- A quarantined worker gets only what has no other worker, and a compile only after some time.
local function is_last_resort(queue, needs)
  local key, field = build_key(queue.build), 'unserved:' .. queue.needs_text
  if another_can_take(needs) then
    call('HDEL', key, field)
    return false
  end
  if needs.kind ~= 'compile' then return true end
  call('HSETNX', key, field, now)
  return now - tonumber(call('HGET', key, field)) >= offer.worker_grace
end

local function build_queue(kind, build, needs_text)
  local priority, user, slots, opened, room =
    unpack(call('HMGET', build_key(build), 'priority', 'user', 'slots', 'opened', ROOM))
  if not priority then return end
  return {
    kind = kind, name = build .. ' ' .. needs_text, build = build, needs_text = needs_text, user = user,
    priority = tonumber(priority), opened = tonumber(opened), promised = kind == SHARDS and room == needs_text,
    slots = tonumber(slots), cores = 0, devices = 0, rank = 0,
  }
end

local function suitable_queue(kind, name)
  local build, needs_text = name:match('^(%S+) (.*)$')
  local needs = cjson.decode(needs_text)
  if has(arg.auxiliary_kinds, needs.kind) ~= offer.beside_slots then return end
  if not meets(me, needs) or (has(needs.avoid, me.name) and another_can_take(needs, needs.avoid)) then return end
  local queue = build_queue(kind, build, needs_text)
  if not queue or (is_quarantined(me, needs) and not (kind == SHARDS and is_last_resort(queue, needs))) then return end
  if kind ~= SHARDS then return queue end
  if not may_start(build, needs) then return end
  queue.cores, queue.devices = needs.cores or 0, needs.devices or 0
  return find_head(queue) and queue or nil
end

local function own_queue(place, ticket, token, rank, memory, batch)
  if not holds(ticket, token) then return end
  if batch ~= '' and not (has_batch(ticket, batch) and call('EXISTS', waiting_keys(ticket)) == 1) then return end
  local build = first_wanter(ticket)
  local queue = build and build_queue(OWN, build, call('HGET', ticket_key(ticket), 'needs'))
  if not queue then return end
  queue.place, queue.rank, queue.memory, queue.ticket = place, rank, memory, batch ~= '' and ticket
  return queue
end

-- Finds the queue's longest batch that this worker can take a key of. Files are asked for only here, when
-- a slot has nothing better to do, so a busy farm moves few.
local function find_batch(queue)
  local key, has_asked = P .. 'batch-queue:' .. queue.name, false
  for _, ticket in ipairs(call('ZREVRANGE', key, 0, BATCHES_TRIED - 1)) do
    local owner = call('HGET', ticket_key(ticket), 'worker')
    local id, memory, blob, avoided =
      unpack(call('HMGET', batch_key(ticket), 'id', 'memory', 'blob', 'avoid:' .. me.name))
    if not (owner and id) or (blob and call('EXISTS', waiting_keys(ticket)) == 0) then
      call('ZREM', key, ticket)
    elseif owner ~= me.name and blob and not avoided then
      queue.ticket, queue.memory = ticket, tonumber(memory)
      return true
    elseif owner ~= me.name and not (blob or has_asked) and call('HSETNX', batch_key(ticket), 'wanted', 1) == 1 then
      notify(owner, cjson.encode({ what = 'wanted', batch = id }))
      has_asked = true
    end
  end
  if call('EXISTS', key) == 0 then call('SREM', P .. 'batch-queues', queue.name) end
  return false
end

-- Gives each queue the slots that its user holds with all builds of that priority.
local function count_users_slots(queues)
  local held = {}
  for _, build in ipairs(call('ZRANGE', P .. 'builds', 0, -1)) do
    local priority, user, slots = unpack(call('HMGET', build_key(build), 'priority', 'user', 'slots'))
    if priority then held[priority .. user] = (held[priority .. user] or 0) + slots end
  end
  for _, queue in ipairs(queues) do queue.users_slots = held[queue.priority .. queue.user] or queue.slots end
end

-- The one order of all work. Priority comes first. Then the user with the fewest slots is next, and of that
-- user's builds the one with the fewest, which shares the farm equally. What has been begun goes before what
-- has not. Other workers' keys come last, since their files have to move. Wide steps go before narrow ones,
-- which would otherwise keep them out, and the most work before less, so that the build does not end on one
-- long step.
local function goes_before(a, b)
  if a.priority ~= b.priority then return a.priority < b.priority end
  -- Room goes to the queue that it was made for. By the time there is enough, another build would lead.
  if a.promised ~= b.promised then return a.promised end
  if a.users_slots ~= b.users_slots then return a.users_slots < b.users_slots end
  if a.slots ~= b.slots then return a.slots < b.slots end
  if (a.rank >= FRONT) ~= (b.rank >= FRONT) then return a.rank >= FRONT end
  if (a.kind == OTHERS_KEYS) ~= (b.kind == OTHERS_KEYS) then return b.kind == OTHERS_KEYS end
  if a.opened ~= b.opened then return a.opened < b.opened end
  if a.devices ~= b.devices then return a.devices > b.devices end
  if a.cores ~= b.cores then return a.cores > b.cores end
  return a.rank > b.rank
end

local function free_slots(priority, room) return priority == 0 and room.slots or room.nightly_slots end

local function fits(queue, room)
  local width = math.max(1, queue.cores)
  -- A shard can take hours, so it leaves what waiting kernels need. But a wide step can only start on an idle host.
  for _, kept in ipairs(queue.kind == SHARDS and room.kept or {}) do
    local priority, slots, memory = unpack(kept)
    if queue.priority > priority or (queue.priority == priority and not (room.idle and width > 1)) then
      if width + slots > free_slots(priority, room) or queue.memory + memory > room.memory then return false end
    end
  end
  -- However large a step is said to be, a host with nothing else tries it.
  local has_slots = room.idle or (width <= free_slots(queue.priority, room) and queue.cores <= room.cores)
  return has_slots and (room.empty or queue.memory <= room.memory)
end

-- If the best work does not fit yet, no later shard is taken, or it never would. Keys are short, so they
-- go on until they alone are in its way. What waits for a device holds back only the others that want a device.
-- Returns the queue to take from, or nil and the one for which keys have to end.
local function choose(queues)
  local function promise(queue) call('HSET', build_key(queue.build), ROOM, queue.needs_text) end
  local held_back, devices_reserved = {}, false
  for _, queue in ipairs(queues) do
    local has_turn = not held_back[queue.kind] and (queue.kind ~= OTHERS_KEYS or find_batch(queue))
    if has_turn and queue.devices > 0 and (devices_reserved or queue.devices > offer.devices) then
      if not devices_reserved then promise(queue) end
      devices_reserved = true
    elseif has_turn and fits(queue, offer) then
      return queue
    elseif has_turn and (queue.kind == SHARDS or queue.rank >= FRONT) then
      -- One that only lacks the next slot is promised nothing, since that slot goes by the shares.
      if queue.kind == SHARDS and (queue.cores > 0 or queue.memory > offer.memory) then promise(queue) end
      held_back[OTHERS_KEYS] = held_back[OTHERS_KEYS] or queue.kind == OWN
      if offer.after_keys and fits(queue, offer.after_keys) then return nil, queue end
      held_back[SHARDS] = true
    end
  end
end

local function take_shard(queue)
  local leases = {}
  for _, id in ipairs(queue.ids) do
    call('HSET', ticket_key(id), 'token', arg.token, 'worker', me.name, 'channel', me.channel)
    call('ZADD', P .. 'leases', now + arg.lease, id)
    local ticket, attempts = unpack(call('HMGET', ticket_key(id), 'ticket', 'attempts'))
    leases[#leases + 1] = '{"ticket":' .. ticket .. ',"attempts":' .. json_list(attempts) .. '}'
  end
  call('ZREM', queue.key, queue.shard)
  if queue.promised then call('HDEL', build_key(queue.build), ROOM) end
  begin(queue.ids[1], offer.slot)
  return string.format('"rank":%.3f,"leases":', queue.rank) .. json_list(table.concat(leases, ','))
end

local function take_own(queue)
  local index = queue.ticket and call('ZPOPMIN', waiting_keys(queue.ticket))[1]
  return string.format('"own":%d,"index":%s', queue.place, index or 'null')
end

-- A key has no lease. If it does not come back in time, its kernel's worker offers it again.
local function take_others_key(queue)
  local id, blob = unpack(call('HMGET', batch_key(queue.ticket), 'id', 'blob'))
  return string.format('"index":%s,"batch":{"id":"%s","blob":"%s","ticket":%s}',
    call('ZPOPMAX', waiting_keys(queue.ticket))[1], id, blob, call('HGET', ticket_key(queue.ticket), 'ticket'))
end

local queues = {}
for place, work in ipairs(offer.own) do queues[#queues + 1] = own_queue(place - 1, unpack(work)) end
local sets = { [SHARDS] = 'queues', [OTHERS_KEYS] = offer.takes_others_keys and 'batch-queues' or nil }
for kind, set in pairs(only_own and {} or sets) do
  for _, name in ipairs(call('SMEMBERS', P .. set)) do queues[#queues + 1] = suitable_queue(kind, name) end
end
if #queues > 1 then count_users_slots(queues) end
table.sort(queues, goes_before)
local best, too_large = choose(queues)
if not best then
  if offer.takes_others_keys and not (offer.beside_slots or only_own) then call('SADD', P .. 'idle', me.name) end
  return arg.token and too_large and (too_large.priority == 0 and 'interactive' or 'nightly') or nil
end
if not arg.token then return 1 end
if not offer.beside_slots then
  for _, field in ipairs({ 'slots', 'slots:' .. me.name }) do
    call('HINCRBY', build_key(best.build), field, math.max(1, best.cores))
  end
end
local take = ({ [SHARDS] = take_shard, [OWN] = take_own, [OTHERS_KEYS] = take_others_key })[best.kind]
return string.format('{"token":"%s","build":%s,"needs":%s,"memory":%.0f,"interactive":%s,%s}', arg.token,
  cjson.encode(best.build), best.needs_text, best.memory, tostring(best.priority == 0), take(best))
