-- Precedes every other script. Each script is one atomic transition, and takes one JSON argument.
--
-- Shared by all protocols, so that each can name the other:
--   farm:workers              hash: name -> WorkerInfo
--   farm:worker-expiry        sorted set: name -> when it counts as gone
--   farm:protocols            sorted set: protocol -> when its last coordinator counts as gone
--   farm:board:1:drained      set of workers; it keeps its first name, so that the marks outlast an upgrade
--   farm:drained-by           hash: worker -> who has drained it
--   farm:totals               hash: what all builds have added up to (see totals.py)
-- Under farm:board:<protocol>:
--   clock                     hash: last (heartbeat from anyone), grace (nothing expires before it), and
--                             checked (the last look at `connected`)
--   connected                 set: channels that their workers have been seen to subscribe to
--   disconnected              sorted set: channel -> when its worker counts as killed, unless it beats again
--   last-seen                 sorted set: worker -> its last heartbeat, while it is connected or lost
--   lost                      hash: worker -> its last WorkerInfo
--   builds                    sorted set: build -> expiry
--   build:<build>             hash: priority, user, arch, fail_fast, halted, opened; slots, which is the sum
--                             of each slots:<worker>; room:<worker> and unserved:<Needs> (see claim.lua);
--                             and withdrawn:<ticket> (see withdraw.lua)
--   demands                   hash: build -> Demand
--   posted:<build>            set: every ticket that the build has posted
--   events:<build>            stream of Event
--   closing                   set: builds whose tickets are still being dropped
--   silent                    set: those of them that have expired, and were not closed by their coordinator
--   queues                     set: "<build> <Needs>"
--   queue:<build> <Needs>      sorted set: shard (ticket ids, joined by spaces) -> rank
--   ticket:<id>               hash: ticket, needs, memory, attempts, lost, and want:<build> for each build;
--                             while leased also token, worker, channel, and stopping if its worker has said
--                             so; once begun also slot, and log and log_start (see LogSoFar)
--   last-log:<id>             a ticket's log after its lease has ended: for a short time, or until it begins again
--   kept-log:<build id> <id>  the same for a day, if its build has expired
--   leases                    sorted set: ticket id -> expiry
--   suspicions:<worker>       hash: toolkit -> Suspicion
--   toolkit:<id>              its ToolkitIncludes
--   arches                    hash: toolkit without the hosts' headers -> the architecture of its workers
--   awaited                   sorted set: "<arch> <Needs>" of a build that cannot post yet -> expiry
-- For tiling keys, under the same prefix:
--   batch:<ticket>            hash: id, memory, blob (once the files are in the store), wanted (once they have
--                             been asked for), avoid:<worker>, and kept (how many keys wait on its worker)
--   batch-keys:<ticket>       sorted set: the indexes of the waiting keys, once the files are in the store
--   batch-queues              set: "<build> <Needs>"
--   batch-queue:<build> <Needs>  sorted set: ticket -> rank
--   idle                      set: workers whose last claim found nothing
--   inbox:<worker>            list of Notice

local call, arg = redis.call, cjson.decode(ARGV[1])
local P = 'farm:board:' .. arg.protocol .. ':'
local DRAINED = 'farm:board:1:drained'
local time = call('TIME')
local now = time[1] + time[2] / 1e6

-- Above every estimate: work that has been begun has already waited its turn. As in messages.py.
local FRONT = 1e12
local MAX_LOST_LEASES = 3
local TICK = math.min(1, arg.lease / 5)
local RECONNECT_SECONDS = math.max(2 * TICK, arg.lease / 5)
local DROPS_PER_CALL = 2000
local LOST_LOG_BYTES = 16384
local DAY = 86400

local function ticket_key(id) return P .. 'ticket:' .. id end
local function build_key(build) return P .. 'build:' .. build end
local function batch_key(ticket) return P .. 'batch:' .. ticket end
local function waiting_keys(ticket) return P .. 'batch-keys:' .. ticket end
local function last_log_key(id) return P .. 'last-log:' .. id end
local function kept_log_key(build, id) return P .. 'kept-log:' .. build:match('^[^/]*') .. ' ' .. id end
local function is_open(build) return call('EXISTS', build_key(build)) == 1 end
local function holds(id, token) return call('HGET', ticket_key(id), 'token') == token end

local function has(list, wanted)
  for _, item in ipairs(list or {}) do if item == wanted then return true end end
  return false
end

local function wanters(id)
  local builds = {}
  for _, field in ipairs(call('HKEYS', ticket_key(id))) do
    if field:sub(1, 5) == 'want:' and is_open(field:sub(6)) then builds[#builds + 1] = field:sub(6) end
  end
  return builds
end

-- The fields in `as_json` stay JSON text, because cjson would round numbers and turn [] into {}.
local function emit(builds, event, as_json)
  local text = cjson.encode(event):sub(1, -2)
  for name, value in pairs(as_json or {}) do text = text .. ',"' .. name .. '":' .. value end
  for _, build in ipairs(builds) do call('XADD', P .. 'events:' .. build, '*', 'event', text .. '}') end
end

local function json_list(items) return '[' .. (items or '') .. ']' end

local function enqueue(build, needs, shard, rank)
  call('SADD', P .. 'queues', build .. ' ' .. needs)
  call('ZADD', P .. 'queue:' .. build .. ' ' .. needs, rank, shard)
end

-- Finds the queue's first shard that still has free tickets for its build, and discards those before it.
local function find_head(queue)
  queue.key = P .. 'queue:' .. queue.name
  while true do
    local head = call('ZREVRANGE', queue.key, 0, 0, 'WITHSCORES')
    if #head == 0 then
      call('SREM', P .. 'queues', queue.name)
      return false
    end
    queue.shard, queue.rank, queue.ids, queue.memory = head[1], tonumber(head[2]), {}, 0
    for id in queue.shard:gmatch('%S+') do
      local needs, token, memory, wanted =
        unpack(call('HMGET', ticket_key(id), 'needs', 'token', 'memory', 'want:' .. queue.build))
      if wanted and needs == queue.needs_text and not token then
        queue.ids[#queue.ids + 1], queue.memory = id, math.max(queue.memory, tonumber(memory))
      end
    end
    if #queue.ids > 0 then return true end
    call('ZREM', queue.key, queue.shard)
  end
end

local function has_batch(ticket, id)
  return call('HGET', batch_key(ticket), 'id') == id and call('EXISTS', ticket_key(ticket)) == 1
end

local function notify(worker, notice)
  call('RPUSH', P .. 'inbox:' .. worker, notice)
  call('EXPIRE', P .. 'inbox:' .. worker, math.ceil(arg.lease))
end

local function wake_idle_workers(except)
  for _, worker in ipairs(call('SMEMBERS', P .. 'idle')) do
    if worker ~= except then notify(worker, '{"what":"look"}') end
  end
  call('DEL', P .. 'idle')
end

-- The open build of the highest priority that wants the ticket, and that priority.
local function first_wanter(id)
  local first, highest
  for _, build in ipairs(wanters(id)) do
    local priority = tonumber(call('HGET', build_key(build), 'priority'))
    if not first or priority < highest then first, highest = build, priority end
  end
  return first, highest
end

-- A worker says how many of its slots each build holds. It gives totals, so a lost call does no lasting harm.
local function note_held(worker, held)
  for _, build in ipairs(call('ZRANGE', P .. 'builds', 0, -1)) do
    local slots, before = unpack(call('HMGET', build_key(build), 'slots', 'slots:' .. worker))
    local change = (held[build] or 0) - tonumber(before or 0)
    if slots and change ~= 0 then
      call('HSET', build_key(build), 'slots', slots + change, 'slots:' .. worker, held[build] or 0)
    end
  end
end

local function halt(build)
  if is_open(build) and call('HSETNX', build_key(build), 'halted', 1) == 1 then
    emit({ build }, { what = 'halted' })
  end
end

-- A halted build still gets its auxiliary steps, such as the lists of completed operators, and the jobs
-- that always run.
local function may_start(build, needs)
  return needs.always or has(arg.auxiliary_kinds, needs.kind) or call('HEXISTS', build_key(build), 'halted') == 0
end

local function begin(id, slot)
  call('HSET', ticket_key(id), 'slot', slot)
  call('DEL', last_log_key(id))
  emit(wanters(id), { what = 'started', ticket = id, worker = call('HGET', ticket_key(id), 'worker'), slot = slot })
end

local function last_log(id) return call('HGET', ticket_key(id), 'log') or call('GET', last_log_key(id)) end

local function end_lease(id)
  local log = call('HGET', ticket_key(id), 'log')
  -- This comes first, since a full Redis refuses a script whose first write needs memory.
  call('HDEL', ticket_key(id), 'token', 'worker', 'channel', 'stopping', 'slot', 'log', 'log_start')
  -- A coordinator that has just been killed will not note the log. It takes a lease to learn that.
  if log then call('SET', last_log_key(id), log, 'EX', math.ceil(3 * arg.lease)) end
  call('ZREM', P .. 'leases', id)
  call('UNLINK', batch_key(id), waiting_keys(id))
end

local function add_attempt(id, attempt)
  local earlier = call('HGET', ticket_key(id), 'attempts')
  call('HSET', ticket_key(id), 'attempts', earlier and earlier .. ',' .. attempt or attempt)
end

local function requeue(id)
  end_lease(id)
  -- No worker may be left to notice that its build has expired.
  call('EXPIRE', last_log_key(id), DAY)
  local builds = wanters(id)
  if #builds == 0 then return call('DEL', ticket_key(id)) end
  local needs, attempts = unpack(call('HMGET', ticket_key(id), 'needs', 'attempts'))
  for _, build in ipairs(builds) do enqueue(build, needs, id, FRONT) end
  emit(builds, { what = 'requeued', ticket = id }, { attempts = json_list(attempts) })
end

-- Halting here, not in the coordinator, leaves no moment in which a freed slot could start something new.
local function finish(id, outcome, failed)
  local builds = wanters(id)
  local worker, attempts = unpack(call('HMGET', ticket_key(id), 'worker', 'attempts'))
  end_lease(id)
  call('DEL', ticket_key(id))
  local event = { what = 'finished', ticket = id, worker = worker }
  emit(builds, event, { attempts = json_list(attempts), outcome = outcome })
  for _, build in ipairs(builds) do
    if failed and call('HGET', build_key(build), 'fail_fast') == '1' then halt(build) end
  end
end

local function close(build)
  call('UNLINK', build_key(build), P .. 'events:' .. build)
  call('ZREM', P .. 'builds', build)
  call('HDEL', P .. 'demands', build)
  for _, kind in ipairs({ 'queue', 'batch-queue' }) do
    for _, queue in ipairs(call('SMEMBERS', P .. kind .. 's')) do
      if queue:match('^%S+') == build then
        call('SREM', P .. kind .. 's', queue)
        call('UNLINK', P .. kind .. ':' .. queue)
      end
    end
  end
  call('SADD', P .. 'closing', build)
end

local function drop_want(id, build)
  if call('HDEL', ticket_key(id), 'want:' .. build) == 1 and #wanters(id) == 0 then
    end_lease(id)
    call('DEL', ticket_key(id))
  end
end

-- Drops a closed build's tickets a part at a time, so that a large one stalls nobody. True if more remain.
local function drop_unwanted()
  local build = call('SRANDMEMBER', P .. 'closing')
  if not build then return false end
  local ids = call('SPOP', P .. 'posted:' .. build, DROPS_PER_CALL)
  local is_silent = call('SISMEMBER', P .. 'silent', build) == 1
  for _, id in ipairs(ids) do
    local log = is_silent and last_log(id)
    if log then call('SET', kept_log_key(build, id), log, 'EX', DAY) end
    drop_want(id, build)
  end
  if #ids < DROPS_PER_CALL then
    call('SREM', P .. 'closing', build)
    call('SREM', P .. 'silent', build)
  end
  return true
end

local function lose_lease(id)
  local worker, begun, log, stopping = unpack(call('HMGET', ticket_key(id), 'worker', 'slot', 'log', 'stopping'))
  -- A worker that was told to stop may be killed next. That says nothing against its step.
  if stopping or not begun then return requeue(id) end
  local attempt = { worker = worker, fault = 'lost', message = 'the worker stopped answering' }
  -- The cut may fall within a character.
  attempt.output = (log or ''):sub(-LOST_LOG_BYTES):gsub('^[\128-\191]+', '')
  add_attempt(id, cjson.encode(attempt))
  if call('HINCRBY', ticket_key(id), 'lost', 1) < MAX_LOST_LEASES then return requeue(id) end
  finish(id, cjson.encode({ fault = 'lost' }), true)
end

local function expired(key) return call('ZRANGEBYSCORE', key, '-inf', now, 'LIMIT', 0, DROPS_PER_CALL) end

-- A worker that was told to stop may be killed next, and one that is starting has never worked.
local function counts_as_lost(info)
  return info and not has({ 'stopping', 'starting' }, cjson.decode(info).paused)
end

local function forget_worker(name)
  call('ZREM', P .. 'last-seen', name)
  call('HDEL', P .. 'lost', name)
end

local function drop_worker(name)
  local info = call('HGET', 'farm:workers', name)
  call('HDEL', 'farm:workers', name)
  if counts_as_lost(info) and call('ZSCORE', P .. 'last-seen', name) then
    call('HSET', P .. 'lost', name, info)
  elseif call('HEXISTS', P .. 'lost', name) == 0 then
    forget_worker(name)
  end
  for _, old in ipairs(call('ZRANGEBYSCORE', P .. 'last-seen', '-inf', now - DAY)) do forget_worker(old) end
  note_held(name, {})
  call('ZREM', 'farm:worker-expiry', name)
  -- Each container has a new name, so these would pile up.
  call('SREM', P .. 'idle', name)
  call('DEL', arg.own_queues .. name)
end

-- Nil if Redis does not say.
local function is_subscribed(channel)
  local count = redis.pcall('PUBSUB', 'NUMSUB', channel)[2]
  return count and count > 0
end

-- The system closes a killed worker's connections at once, but not those of one that is slow or cut off.
-- A proxy that restarts closes them too, so a longer lease gives them longer to come back.
local function notice_closed_connections()
  local channels, closed = call('SMEMBERS', P .. 'connected'), {}
  for _, channel in ipairs(channels) do
    if is_subscribed(channel) == false then closed[#closed + 1] = channel end
  end
  -- If all have closed at once, the cause is Redis.
  local are_killed = #closed < #channels or #channels == 1
  for _, channel in ipairs(closed) do
    call('SREM', P .. 'connected', channel)
    if are_killed then call('ZADD', P .. 'disconnected', now + RECONNECT_SECONDS, channel) end
  end
end

local function drop_killed_worker(channel)
  call('ZREM', P .. 'disconnected', channel)
  for _, id in ipairs(call('ZRANGE', P .. 'leases', 0, -1)) do
    if call('HGET', ticket_key(id), 'channel') == channel then lose_lease(id) end
  end
  for _, text in ipairs(call('HVALS', 'farm:workers')) do
    local worker = cjson.decode(text)
    if worker.channel == channel then drop_worker(worker.name) end
  end
end

-- Run by every heartbeat. A gap between heartbeats means that Redis was unreachable, which is nobody's fault.
local function expire()
  local last, grace, checked = unpack(call('HMGET', P .. 'clock', 'last', 'grace', 'checked'))
  local gap = now - tonumber(last or 0)
  if gap > arg.lease / 2 or not grace then grace = now + arg.lease end
  if gap > RECONNECT_SECONDS then call('DEL', P .. 'connected', P .. 'disconnected') end
  call('HSET', P .. 'clock', 'last', now, 'grace', grace)
  if math.abs(now - tonumber(checked or 0)) > TICK / 2 then
    call('HSET', P .. 'clock', 'checked', now)
    notice_closed_connections()
  end
  for _, channel in ipairs(expired(P .. 'disconnected')) do drop_killed_worker(channel) end
  if now < tonumber(grace) then return end
  for _, build in ipairs(expired(P .. 'builds')) do
    close(build)
    call('SADD', P .. 'silent', build)
  end
  for _, id in ipairs(expired(P .. 'leases')) do lose_lease(id) end
  for _, name in ipairs(expired('farm:worker-expiry')) do drop_worker(name) end
  drop_unwanted()
end
