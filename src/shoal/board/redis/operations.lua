-- The operations of a board. A request is [name, arguments...] in MessagePack, and the reply is
-- [status, results...]. Any status but "ok" means that the operation changed nothing.

local FORMAT = 1
local RECEIPT_US = 3600e6 -- a receipt lasts from half of this to all of it
local EPOCH_GAP = 1000000
local TURN_US = 50000 -- how long after it last asked a waiting writer keeps its turn
local SMALL_BYTES = 2048

local operations = {}
local fields_for = {} -- by operation: adds the fields to fetch with the marks to `names`
local out_of_memory, arguments -- of this call

-- Versions rise more slowly than microseconds pass, so the clock is above any that were lost.
-- The gap, over what survived and what the client has seen, covers a clock that is behind.
local function begin_epoch(replid, seen)
  floor = math.max(now, math.max(high, floor + serial) + EPOCH_GAP, seen + EPOCH_GAP)
  serial, high, terms, events = 0, floor, floor, { now }
  set_field('replid', replid)
  call('DEL', feed, user_feed)
  flush_events()
  for _, session in ipairs(sessions()) do end_session(session) end
end

-- The first call on every connection, so that none reaches a new server in an old epoch.
local function greet(create, epoch, wanted_keys, seen, replid)
  local format = field('format')
  if format and tonumber(format) ~= FORMAT then return { 'format', format } end
  if not load_marks() then
    if not create then return { 'gone' } end
    floor, serial, high, due, count, max_keys = 0, 0, 0, NEVER, 0, wanted_keys
    set_field('format', digits(FORMAT))
    set_field('epoch', epoch)
    set_field('contracts', to_msgpack({}))
  end
  if replid ~= field('replid') then begin_epoch(replid, seen) end
  save()
  return { 'ok', field('epoch'), floor, max_keys }
end

function fields_for.get(names, key)
  names[2] = 'v' .. key
end

function operations.get(key)
  return { 'ok', field('v' .. key) }
end

local function entry_of(key)
  local packed = field('h' .. key)
  local version, time = stamp_of(packed)
  return version > 0 and { version, time, field('v' .. key), commit_of(packed, time) }
end

function fields_for.read(names, keys, versions_of)
  for i = 1, #keys do names[2 * i], names[2 * i + 1] = 'h' .. keys[i], 'v' .. keys[i] end
  for i = 1, #versions_of do names[#names + 1] = 'h' .. versions_of[i] end
end

-- With `since`, it also names the keys that have changed after that cursor, if it can.
function operations.read(keys, versions_of, since)
  local entries, versions, touched = {}, {}, false
  for i = 1, #keys do entries[i] = entry_of(keys[i]) end
  for i = 1, #versions_of do versions[i] = stamp_of(field('h' .. versions_of[i])) end
  local recent = since and feed_after(since, FEED_ENTRIES)
  if recent then
    touched = {}
    for _, entry in ipairs(recent) do
      for i = 2, #entry, 3 do
        if entry[i + 1] ~= 'u' then touched[#touched + 1] = entry[i] end
      end
    end
  end
  return { 'ok', { floor, serial }, entries, versions, touched }
end

-- The last item names the thread or coroutine in the way, if it is of the caller's own process.
local function blocked(status, key, hold, session, patience)
  local owner = hold.session == session and hold.thread or 0
  return { status, key, hold.pid, { floor, serial }, patience or due - now, owner }
end

local function lock_in_the_way(key, session, thread, task)
  local other, own_too = nil, false
  for _, hold in pairs(locks_of(key).holds) do
    if hold.session == session and (hold.thread == thread or hold.thread == task) then
      own_too = true
    elseif hold.mode ~= 'waiting' then
      other = hold
    end
  end
  return other and blocked(own_too and 'deadlock' or 'busy', key, other, session)
end

-- A full server takes a commit that deletes a key and writes little, such as one that drops
-- tasks' results and counts them.
local function mostly_deletes(writes)
  local deletes, bytes = false, 0
  for _, write in ipairs(writes) do
    if write[2] then
      local value = type(write[2]) == 'number' and arguments[write[2] + 1] or write[2]
      bytes = bytes + #write[1] + #value
    elseif field('h' .. write[1]) then
      deletes = true
    end
  end
  return deletes and bytes <= 8192
end

-- A write is {key, value or false, ttl, ephemeral, history, other owners, what it keeps}, and the
-- last two may be nil. A large value is the number of a further argument, since Lua hashes
-- every byte of each string that it makes.
local function refusal_of(session, thread, task, held, checks, writes)
  if held and not locks_of(held[1]).holds[held[2]] then return { 'lapsed', held[1] } end
  local growth, is_full = 0, out_of_memory and not mostly_deletes(writes)
  for i = 1, #writes do
    local write = writes[i]
    local key = write[1]
    local refusal = field('l' .. key) and lock_in_the_way(key, session, thread, task)
    if refusal then return refusal end
    if write[6] then
      for _, owner in ipairs(write[6]) do
        if is_alive(owner) then return { 'owned', key, owner } end
      end
    end
    if write[2] and is_full then return { 'memory', key } end
    growth = growth + (write[2] and 1 or 0) - (field('h' .. key) and 1 or 0)
  end
  for key, version in next, checks do
    if stamp_of(field('h' .. key)) ~= version then return { 'conflict', key } end
  end
  if growth > 0 and count + growth > max_keys then return { 'full', writes[1][1], max_keys } end
end

local function commit(checks, writes, their_terms, session, lease, pid, thread, held, task)
  if their_terms ~= terms then return { 'terms' } end
  local refusal = refusal_of(session, thread, task, held, checks, writes)
  if refusal then return refusal end
  local reply = { 'ok', now, this_commit() }
  for i = 1, #writes do
    local write = writes[i]
    if not write[2] then
      reply[i + 3] = remove(write[1], 'd')
    else
      if write[4] then renew(session, lease) end
      local value = type(write[2]) == 'number' and arguments[write[2] + 1] or write[2]
      local owner = write[4] and session or 0
      reply[i + 3] = put(write[1], value, write[3], owner, pid, write[5], write[7])
    end
  end
  return reply
end

function fields_for.commit(names, line, _, checks, writes, _, session)
  local n = 2
  names[2] = line
  for i = 1, #writes do
    local key = writes[i][1]
    names[n + 1], names[n + 2], n = 'h' .. key, 'l' .. key, n + 2
    if writes[i][4] then names[n + 1], n = 's' .. bytes(session), n + 1 end
  end
  for key in next, checks do names[n + 1], n = 'h' .. key, n + 1 end
  names[n + 1] = 'userfeed'
end

-- A write that is sent again gets its first reply, and one that is overtaken does nothing.
function operations.commit(line, number, ...)
  local receipt, deadline = field(line), 0
  if receipt then
    local last
    last, deadline = unpack_struct('<dd', receipt)
    if last >= number then return receipt:sub(17) end
  end
  if deadline < now + RECEIPT_US / 2 then
    reschedule(line, deadline, now + RECEIPT_US)
    deadline = now + RECEIPT_US
  end
  local reply = commit(...)
  local packed = to_msgpack(reply)
  set_field(line, pack('<dd', number, deadline) .. packed)
  if reply[1] ~= 'conflict' then return packed end
  local head = head_of(reply[2]) -- A small entry goes with the conflict, for the next try.
  if not head or head.size <= SMALL_BYTES then reply[3] = entry_of(reply[2]) end
  return reply
end

local function logged_entry(entry)
  local version, time = tonumber(entry[1]:sub(1, -3)), tonumber(entry[2][1])
  return { version, time, entry[2][2], commit_or_time(entry[2][3], time) }
end

function operations.history(key, after)
  local head, entries = head_of(key), {}
  if head and head.logged then
    local from = digits(math.max(head.born, after + 1))
    for i, entry in ipairs(call('XRANGE', history_of(key), from, '+')) do
      entries[i] = logged_entry(entry)
    end
  elseif head and head.version > after then
    entries[1] = entry_of(key)
  end
  return { 'ok', entries }
end

-- A binary search over versions, which may have gaps. `seconds` is a Unix time.
function operations.nearest(key, seconds)
  local head = head_of(key)
  if not head or not head.logged then return { 'ok', entry_of(key) } end
  local low, top, before, after = head.born, head.version, nil, nil
  local probe = low
  while low <= top do
    local logged = call('XRANGE', history_of(key), digits(probe), digits(top), 'COUNT', 1)[1]
    local entry = logged and logged_entry(logged)
    if entry and entry[2] / 1e6 < seconds then
      before, low = entry, entry[1] + 1
    else
      after, top = entry or after, probe - 1
    end
    probe = low + math.floor((top - low) / 2)
  end
  if before and after and after[2] / 1e6 - seconds < seconds - before[2] / 1e6 then before = nil end
  return { 'ok', before or after or entry_of(key) }
end

function operations.keys(span)
  return { 'ok', keys_in(span) }
end

function operations.scan(spans, with_values)
  local keys, names, found = {}, {}, {}
  for _, span in ipairs(spans) do
    for _, key in ipairs(keys_in(span)) do
      keys[#keys + 1], names[#names + 1] = key, 'h' .. key
      if with_values then names[#names + 1] = 'v' .. key end
    end
  end
  fetch(names, #names)
  for i, key in ipairs(keys) do
    local head = head_of(key)
    found[i] = {
      key, head.version, head.born, head.writes, head.time,
      head.deadline > 0 and head.deadline - now, head.owner > 0, head.pid, head.size, head.logged,
      with_values and field('v' .. key), head.commit,
    }
  end
  return { 'ok', { floor, serial }, found }
end

local function events_in(entries, spans)
  local found, n, find = {}, 0, string.find
  for e = 1, #entries do
    local entry = entries[e]
    for i = 2, #entry, 3 do
      local key = entry[i]
      for j = 1, #spans do
        local span = spans[j]
        if span[2] and key == span[1]
          or not span[2] and find(key, span[1], 1, true) == 1 and find(key, span[3], 1, true)
        then
          if entry[i + 1] ~= 'u' then
            n = n + 1
            found[n] = { key, entry[i + 1], entry[i + 2], entry[1], false, entry.commit }
          end
          break
        end
      end
    end
  end
  return found
end

-- The events after a cursor, as {key, kind, version, time, the value if still held, commit}.
function operations.poll(cursor, spans, latest, limit, of_users)
  local entries, reached = (of_users and user_feed_after or feed_after)(cursor, limit)
  if not entries then return { 'overrun' } end
  local found, last, names, n = events_in(entries, spans), {}, {}, 0
  for i = #found, 1, -1 do
    local event = found[i]
    local key = event[1]
    if not last[key] then
      last[key] = event
      if event[2] == 's' then names[n + 1], names[n + 2], n = 'h' .. key, 'v' .. key, n + 2 end
    end
  end
  fetch(names, n)
  for i = 1, #found do
    local event = found[i]
    local key, version = event[1], event[3]
    if event[2] == 's' then
      if last[key] == event and stamp_of(field('h' .. key)) == version then
        event[5] = field('v' .. key)
      elseif not latest then
        local logged = call('XRANGE', history_of(key), digits(version), digits(version))[1]
        event[5] = logged and logged[2][2] or false
      end
    end
  end
  return { 'ok', { floor, reached }, reached < serial, due - now, found }
end

function operations.keep_user_feed()
  if not field('userfeed') then set_field('userfeed', '') end
  return { 'ok' }
end

-- Whoever must wait leaves a hold. A writer's keeps new readers out, and a reader's is granted as
-- soon as a writer lets go, so neither starves. `owner` is the thread, or one of its coroutines.
function operations.lock(key, token, mode, session, lease, pid, owner, thread)
  local locks, blocker, waiter, reentering = locks_of(key), nil, nil, false
  local since, earlier = locks.holds[token] and locks.holds[token].since or now, nil
  for other, hold in pairs(locks.holds) do
    if other == token then
      if hold.mode == mode then return { 'ok', hold.recovered } end
    elseif hold.session == session and (hold.thread == owner or hold.thread == thread) then
      if mode == 'write' or hold.mode == 'write' then return { 'deadlock', key } end
      reentering = true
    elseif hold.mode == 'waiting' then
      if not hold.reader then
        waiter = hold
        if hold.since and hold.since < since and now - hold.asked < TURN_US then earlier = hold end
      end
    elseif mode == 'write' or hold.mode == 'write' then
      blocker = hold
    end
  end
  if mode == 'read' and not reentering then blocker = blocker or waiter end
  local gives_way = mode == 'write' and not blocker and earlier
  blocker = blocker or gives_way
  local recovered = locks.recovered or false
  renew(session, lease)
  own(session, 'l' .. key, true)
  locks.holds[token] = {
    mode = blocker and 'waiting' or mode, session = session, thread = owner, pid = pid,
    recovered = recovered, reader = mode == 'read' or nil, since = since, asked = now,
  }
  locks.recovered = recovered and not (mode == 'write' and not blocker)
  save_locks(key, locks)
  if blocker then return blocked('busy', key, blocker, session, gives_way and TURN_US) end
  return { 'ok', recovered }
end

-- One who is `passing` has mended nothing, so the next holder is told as it was.
function operations.unlock(key, token, session, passing)
  local locks, more = locks_of(key), false
  local ended = locks.holds[token]
  if ended then
    locks.holds[token] = nil
    if passing and ended.mode == 'write' then locks.recovered = ended.recovered end
    for _, hold in pairs(locks.holds) do
      more = more or hold.session == session
      if ended.mode == 'write' and hold.reader then
        hold.mode, hold.recovered = 'read', locks.recovered or false
      end
    end
    save_locks(key, locks)
    if not more then own(session, 'l' .. key, false) end
    announce(key, 'u', 0)
  end
  return { 'ok' }
end

-- A session that owns nothing needs no renewal, and is told so.
function operations.renew(session, lease)
  local prefix = 'o' .. bytes(session)
  local owns = call('ZLEXCOUNT', index, '[' .. prefix, '(' .. prefix .. '\255') > 0
  if owns then renew(session, lease) end
  return { 'ok', owns }
end

function operations.leave(session)
  end_session(session)
  return { 'ok' }
end

function operations.contracts()
  local contracts, living = field('contracts'), {}
  for _, contract in ipairs(from_msgpack(contracts)) do
    if contract[5] > 0 and is_alive(contract[5]) then living[#living + 1] = contract[5] end
  end
  return { 'ok', terms, contracts, living }
end

function operations.declare(their_terms, contracts, owner, lease)
  if their_terms ~= terms then return { 'terms' } end
  set_field('contracts', contracts)
  if owner then
    renew(owner, lease)
    own(owner, 'contracts', true)
  end
  terms, changed = terms + 1, true
  return { 'ok' }
end

function operations.stats(thorough)
  local participants = {}
  for i, session in ipairs(thorough and sessions() or {}) do
    local holds = {}
    for _, key in ipairs(members_under('o' .. bytes(session) .. 'l')) do
      for _, hold in pairs(locks_of(key).holds) do
        if hold.session == session then holds[#holds + 1] = { key, hold.mode } end
      end
    end
    participants[i] = { session, holds }
  end
  return { 'ok', count, max_keys, participants }
end

function operations.time()
  return { 'ok', now }
end

function operations.check()
  local faults, heads, deadlines = {}, 0, 0
  local function expect(holds, fault, key)
    if not holds then faults[#faults + 1] = fault .. ' ' .. key end
  end
  local function listed(member)
    return call('ZSCORE', index, member)
  end
  for _, name in ipairs(call('HKEYS', root)) do
    local kind, key = name:sub(1, 1), name:sub(2)
    if kind == 'v' then expect(head_of(key), 'a value has no head:', key) end
    if kind == 's' or kind == 'q' then deadlines = deadlines + 1 end
    if kind == 'h' then
      local head = head_of(key)
      local deadline, owner = head.deadline, head.owner
      heads, deadlines = heads + 1, deadlines + (deadline > 0 and 1 or 0)
      expect(call('HSTRLEN', root, 'v' .. key) == head.size, 'the size is wrong:', key)
      expect(listed('k' .. key), 'the index lacks', key)
      expect(head.version <= high, 'the version is above the highest:', key)
      expect(owner == 0 or is_alive(owner), 'it has outlived its owner:', key)
      expect(owner == 0 or listed('o' .. bytes(owner) .. name), 'its owner lacks', key)
      expect(deadline == 0 or listed('d' .. bytes(deadline) .. name), 'it will not expire:', key)
    end
  end
  local indexed = call('ZLEXCOUNT', index, '[k', '(l')
  expect(heads == count and heads == indexed, 'the count of keys is not', heads)
  expect(deadlines == call('ZLEXCOUNT', index, '[d', '(e'), 'the deadlines are not', deadlines)
  return { 'ok', faults }
end

local function perform(name, ...)
  if name == 'greet' then return greet(...) end
  if name == 'full' then
    out_of_memory = true
    return perform(...)
  end
  local names = { 'm' }
  if fields_for[name] then fields_for[name](names, ...) end
  fetch(names, #names)
  if not load_marks() then return { 'gone' } end
  if due <= now then reap() end
  local reply = operations[name](...)
  save()
  return reply
end

local function serve(keys, given)
  begin_call(keys[1])
  out_of_memory, arguments = false, given
  local reply = perform(unpack(from_msgpack(arguments[1])))
  fields, arguments = nil, nil
  return type(reply) == 'string' and reply or to_msgpack(reply)
end

-- A replica refuses both, so none serves stale reads. A full server refuses the first, and the
-- client then sends the same write to the second, marked "full", which lets it delete.
redis.register_function('LIBRARY_write', serve)
redis.register_function({ function_name = 'LIBRARY', callback = serve, flags = { 'allow-oom' } })
