-- What waits for a slot, as rows for QueueInfo. It writes nothing, so it also answers when Redis is full.
local rows, by_name, counted = {}, {}, {}

-- A toolkit that no worker has had yet is the submitter's own.
local function arch_for(needs, submitters)
  for _, tag in ipairs(needs.tags or {}) do
    local release = tag:match('^toolkit:([^+]*)') or tag:match('^release:(.*)')
    if release then return call('HGET', P .. 'arches', release) or submitters end
  end
  return ''
end

local function add_row(build, needs, submitters_arch)
  local arch = arch_for(cjson.decode(needs), submitters_arch)
  rows[#rows + 1] = { build = build, needs = needs, arch = arch, shards = 0, steps = 0, keys = 0 }
  return rows[#rows]
end

-- Nil for a silent build. With no worker, nobody else would notice that it has gone.
local function row_of(name)
  local build, needs = name:match('^(%S+) (.*)$')
  if tonumber(call('ZSCORE', P .. 'builds', build) or 0) < now or not is_open(build) then return end
  by_name[name] = by_name[name] or add_row(build, needs, call('HGET', build_key(build), 'arch'))
  return by_name[name]
end

-- What several builds want counts for one of them.
local function is_new(what)
  local new = not counted[what]
  counted[what] = true
  return new
end

for _, name in ipairs(call('SMEMBERS', P .. 'queues')) do
  local row = row_of(name)
  if row and may_start(row.build, cjson.decode(row.needs)) then
    for _, shard in ipairs(call('ZRANGE', P .. 'queue:' .. name, 0, -1)) do
      row.shards = row.shards + 1
      for id in shard:gmatch('%S+') do row.steps = row.steps + (is_new(id) and 1 or 0) end
    end
  end
end
for _, name in ipairs(call('SMEMBERS', P .. 'batch-queues')) do
  local row = row_of(name)
  for _, ticket in ipairs(row and call('ZRANGE', P .. 'batch-queue:' .. name, 0, -1) or {}) do
    if is_new(batch_key(ticket)) then
      row.keys = row.keys + (call('HGET', batch_key(ticket), 'kept') or 0) + call('ZCARD', waiting_keys(ticket))
    end
  end
end
for _, awaited in ipairs(call('ZRANGEBYSCORE', P .. 'awaited', now, '+inf')) do
  local arch, needs = awaited:match('^(%S*) (.*)$')
  add_row('', needs, arch).steps = 1
end
for place, row in ipairs(rows) do rows[place] = cjson.encode(row) end
return rows
