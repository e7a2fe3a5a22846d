-- A worker takes the best shard or tiling key that fits its offer. With no token, it only learns how many wait.
-- The cost grows with the number of queues, never with their length.
local offer = arg.offer
local registered = call('HGET', 'farm:workers', offer.worker)
if not registered then return nil end
local me = cjson.decode(registered)
-- Even so, a worker finishes the kernels that it has started.
local only_own = offer.only_own or call('SISMEMBER', DRAINED, me.name) == 1
-- A field of a build's hash: the Needs of the queue that this worker is making room for.
local ROOM = 'room:' .. me.name
-- The kinds of queue, in the order in which one build's are served.
local SHARDS, OWN_KEYS, OTHERS_KEYS = 1, 2, 3
local BATCHES_TRIED = 8

local function meets(worker, needs)
  if worker.protocol ~= arg.protocol or (worker.paused ~= '' and not worker.quarantined) then return false end
  for _, tag in ipairs(needs.tags or {}) do if not has(worker.tags, tag) then return false end end
  return (needs.cores or 0) <= worker.cores and (needs.devices or 0) <= worker.devices
    and (needs.memory or 0) <= worker.memory
end

local function another_can_take(needs, avoid)
  for _, name in ipairs(call('ZRANGEBYSCORE', 'farm:worker-expiry', now, '+inf')) do
    local worker = cjson.decode(call('HGET', 'farm:workers', name) or '{}')
    if not has(avoid, name) and not worker.quarantined and meets(worker, needs) then return true end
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
  local priority, running, opened, halted, room =
    unpack(call('HMGET', build_key(build), 'priority', 'running', 'opened', 'halted', ROOM))
  if not priority then return end
  return {
    kind = kind, name = build .. ' ' .. needs_text, build = build, needs_text = needs_text, halted = halted,
    priority = tonumber(priority), opened = tonumber(opened), promised = kind == SHARDS and room == needs_text,
    running = tonumber(running) + call('ZCOUNT', P .. 'extra-keys:' .. build, now, '+inf'),
    lacks_slot = false, cores = 0, devices = 0, rank = 0,
  }
end

local function suitable_queue(kind, name)
  local build, needs_text = name:match('^(%S+) (.*)$')
  local needs = cjson.decode(needs_text)
  if has(arg.auxiliary_kinds, needs.kind) ~= offer.beside_slots then return end
  if not meets(me, needs) or (has(needs.avoid, me.name) and another_can_take(needs, needs.avoid)) then return end
  local queue = build_queue(kind, build, needs_text)
  if not queue or (me.quarantined and not (kind == SHARDS and is_last_resort(queue, needs))) then return end
  if kind ~= SHARDS then return queue end
  -- A halted build still gets its auxiliary steps, such as the lists of completed operators,
  -- and the jobs that always run.
  if queue.halted and not (offer.beside_slots or needs.always) then return end
  queue.cores, queue.devices = needs.cores or 0, needs.devices or 0
  return find_head(queue) and queue or nil
end

local function own_keys()
  for _, batch in ipairs(offer.own_batches) do
    local ticket, id, lacks_slot = unpack(batch)
    if call('EXISTS', waiting_keys(ticket)) == 1 and has_batch({ ticket = ticket, id = id }) then
      local build = first_wanter(ticket)
      local queue = build and build_queue(OWN_KEYS, build, call('HGET', ticket_key(ticket), 'needs'))
      if queue then
        queue.ticket, queue.is_own, queue.lacks_slot = ticket, true, lacks_slot
        queue.memory = tonumber(call('HGET', batch_key(ticket), 'memory'))
        return queue
      end
    end
  end
end

-- Finds the queue's longest batch that this worker can take a key of. Files are asked for only here, when
-- a slot has nothing better to do, so a busy farm moves none.
local function find_batch(queue)
  local key, has_asked = P .. 'batch-queue:' .. queue.name, false
  for _, ticket in ipairs(call('ZREVRANGE', key, 0, BATCHES_TRIED - 1)) do
    local owner = call('HGET', ticket_key(ticket), 'worker')
    local id, memory, blob, avoided =
      unpack(call('HMGET', batch_key(ticket), 'id', 'memory', 'blob', 'avoid:' .. me.name))
    if not (owner and id) or call('ZCOUNT', waiting_keys(ticket), 0, '+inf') == 0 then
      call('ZREM', key, ticket)
    elseif owner == me.name or (blob and not avoided) then
      queue.ticket, queue.is_own, queue.memory = ticket, owner == me.name, tonumber(memory)
      return true
    elseif not blob and not has_asked and call('HSETNX', batch_key(ticket), 'wanted', 1) == 1 then
      notify(owner, cjson.encode({ what = 'wanted', batch = id }))
      has_asked = true
    end
  end
  if call('EXISTS', key) == 0 then call('SREM', P .. 'batch-queues', queue.name) end
  return false
end

-- The order of the queue. Priority comes first. Within one, a kernel that has lent its slot gets one back,
-- and other workers' keys come last, since their files have to move. Among the rest, the build with the
-- fewest running steps and keys is next, which shares the farm equally. Within a build, keys only fill the
-- slots that shards leave idle. Wide steps go before narrow ones, which would otherwise keep them out, and
-- long before short, so that the build does not end on one long step.
local function goes_before(a, b)
  if a.priority ~= b.priority then return a.priority < b.priority end
  if a.lacks_slot ~= b.lacks_slot then return a.lacks_slot end
  if (a.kind == OTHERS_KEYS) ~= (b.kind == OTHERS_KEYS) then return b.kind == OTHERS_KEYS end
  -- Room goes to the queue that it was made for. By the time there is enough, another build would lead.
  if a.promised ~= b.promised then return a.promised end
  if a.running ~= b.running then return a.running < b.running end
  if a.opened ~= b.opened then return a.opened < b.opened end
  if a.kind ~= b.kind then return a.kind < b.kind end
  if a.devices ~= b.devices then return a.devices > b.devices end
  if a.cores ~= b.cores then return a.cores > b.cores end
  return a.rank > b.rank
end

local function fits(queue)
  local width = math.max(1, queue.cores)
  -- A nightly step can take hours, and an interactive kernel will soon need a slot to link in.
  if queue.kind == SHARDS and queue.priority > 0 and offer.keeps_a_slot and width >= offer.slots then return false end
  -- However large a step is said to be, an idle host tries it.
  if offer.idle then return true end
  local slots = queue.priority == 0 and offer.slots or offer.nightly_slots
  return width <= slots and queue.cores <= offer.cores and queue.memory <= offer.memory
end

-- If the best shard does not fit yet, nothing smaller is taken, or it never would. One that waits for a
-- device holds back only the others that want a device, and an extra key holds back nothing.
-- Returns the queue to take from, or nil and the one that needs more room.
local function choose(queues)
  local function promise(queue) call('HSET', build_key(queue.build), ROOM, queue.needs_text) end
  local devices_reserved = false
  for _, queue in ipairs(queues) do
    if queue.kind ~= SHARDS then
      if (queue.kind == OWN_KEYS or find_batch(queue)) and fits(queue) then return queue end
      if queue.lacks_slot then return nil, queue end
    elseif queue.devices > 0 and (devices_reserved or queue.devices > offer.devices) then
      if not devices_reserved then promise(queue) end
      devices_reserved = true
    elseif fits(queue) then
      return queue
    else
      promise(queue)
      return nil, queue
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
  begin(queue.ids[1], queue.build, offer.slot)
  return '"leases":[' .. table.concat(leases, ',') .. ']'
end

-- A key has no lease. If it does not come back in time, its kernel's worker offers it again.
local function take_key(queue)
  local ticket = queue.ticket
  local index = call(queue.is_own and 'ZPOPMIN' or 'ZPOPMAX', waiting_keys(ticket))[1]
  local id, blob = unpack(call('HMGET', batch_key(ticket), 'id', 'blob'))
  local key = { batch = { ticket = ticket, id = id }, index = tonumber(index), charged_to = '' }
  key.waiting = call('ZCARD', waiting_keys(ticket))
  if key.waiting == 0 then call('ZREM', P .. 'batch-queue:' .. queue.name, ticket) end
  call('ZADD', P .. 'batch-queue:' .. queue.name, 'XX', key.waiting, ticket)
  if not queue.is_own then
    key.blob = blob
    call('HSET', batch_key(ticket), 'holder:' .. index, me.name)
  end
  if not queue.lacks_slot then
    key.charged_to = queue.build
    call('ZADD', P .. 'extra-keys:' .. queue.build, now + arg.lease, arg.token)
  end
  return '"key":' .. cjson.encode(key)
end

local queues = { own_keys() }
local sets = { [SHARDS] = 'queues', [OTHERS_KEYS] = offer.takes_others_keys and 'batch-queues' or nil }
for kind, set in pairs(only_own and {} or sets) do
  for _, name in ipairs(call('SMEMBERS', P .. set)) do queues[#queues + 1] = suitable_queue(kind, name) end
end
table.sort(queues, goes_before)
local best, too_large = choose(queues)
if not best then
  if offer.takes_others_keys and not (offer.beside_slots or only_own) then call('SADD', P .. 'idle', me.name) end
  return arg.token and too_large and (too_large.priority == 0 and 'interactive' or 'nightly') or nil
end
if not arg.token then
  local waiting = best.ticket and call('ZCARD', waiting_keys(best.ticket)) or 0
  for _, queue in ipairs(queues) do waiting = waiting + (queue.key and call('ZCARD', queue.key) or 0) end
  return waiting
end
return string.format('{"token":"%s","needs":%s,"memory":%.0f,"interactive":%s,%s}', arg.token, best.needs_text,
  best.memory, tostring(best.priority == 0), best.kind == SHARDS and take_shard(best) or take_key(best))
