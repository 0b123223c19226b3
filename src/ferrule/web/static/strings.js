// The page's text, as [English, Chinese].

const STRINGS = {
  conversations: ["Conversations", "对话列表"],
  newConversation: ["New conversation", "新对话"],
  deleteConversation: ["Delete conversation", "删除对话"],
  confirmDelete: ["Permanently delete this conversation?", "要永久删除这个对话吗？"],
  showMore: ["Show more", "显示更多"],
  showEarlier: ["Show earlier messages", "显示更早的消息"],
  otherLanguage: ["中文", "English"],
  toggleTheme: ["Switch between light and dark", "切换浅色和深色"],
  welcome: ["How can I help?", "有什么可以帮你？"],
  welcomeDetail: [
    "Each tool call appears here with its arguments and result.",
    "每次工具调用都会在这里显示参数和结果。",
  ],
  messages: ["Messages", "消息记录"],
  message: ["Message", "消息"],
  placeholder: ["Write a message…", "输入消息…"],
  keyboardHint: [
    "Enter to send · Shift+Enter for a new line · Esc to stop",
    "Enter 发送 · Shift+Enter 换行 · Esc 停止",
  ],
  send: ["Send", "发送"],
  stop: ["Stop", "停止"],
  attachments: ["Attachments: {}", "附件：{} 个"],
  reasoning: ["Reasoning", "思考过程"],
  copy: ["Copy", "复制"],
  copied: ["Copied", "已复制"],
  image: ["Image", "图片"],
  arguments: ["Arguments", "参数"],
  result: ["Result", "结果"],
  omitted: ["{} more characters are not shown.", "另有 {} 个字符未显示。"],
  milliseconds: ["{} ms", "{} 毫秒"],
  seconds: ["{} s", "{} 秒"],
  "call.running": ["Running", "运行中"],
  "call.waiting": ["Waiting", "等待中"],
  "call.done": ["Done", "已完成"],
  "call.error": ["Failed", "失败"],
  "call.denied": ["Denied", "已拒绝"],
  "call.interrupted": ["Interrupted", "已中断"],
  "call.unknown": ["Outcome unknown", "结果未知"],
  "call.approval": ["Needs approval", "待批准"],
  "call.unknown_outcome": ["Outcome unknown", "结果未知"],
  "call.external": ["Needs a result", "等待结果"],
  "explain.unknown_outcome": [
    "This call, or an earlier one to the same tool, was interrupted and may have taken effect. Check before you decide.",
    "这次调用（或此前对同一工具的调用）被中断，可能已经生效。请先核实再决定。",
  ],
  "explain.external": [
    "This tool does not run on the server. Enter its result.",
    "这个工具不在服务器上运行，请填写它的结果。",
  ],
  approve: ["Approve", "批准"],
  edit: ["Edit", "修改"],
  deny: ["Deny", "拒绝"],
  cancel: ["Cancel", "取消"],
  approveEdited: ["Approve with changes", "按修改批准"],
  editedArguments: ["Arguments (JSON)", "参数（JSON）"],
  invalidJson: ["The arguments must be a JSON object.", "参数必须是 JSON 对象。"],
  addReason: ["Deny with a reason", "拒绝并说明"],
  reason: ["Reason, which the model reads", "原因（模型会读到）"],
  tookEffect: ["It took effect", "已经生效"],
  runAgain: ["Run it again", "重新运行"],
  doNotRepeat: ["Do not repeat", "不再运行"],
  enterResult: ["Enter result", "填写结果"],
  saveResult: ["Save result", "保存结果"],
  confirmedResult: ["The user confirmed that the call took effect.", "用户已确认该调用生效。"],
  "run.cancelled": ["Stopped.", "已停止。"],
  "run.interrupted": ["The server stopped during this turn.", "服务器在这一轮中途停止。"],
  "run.failed": ["This turn failed.", "这一轮失败了。"],
  resumed: ["Continuing: {}", "继续处理：{}"],
  continue: ["Continue", "继续"],
  retry: ["Retry", "重试"],
  offline: ["Cannot reach the server. Check the connection.", "无法连接服务器，请检查网络。"],
  busy: ["This conversation has a turn in progress.", "这个对话正在处理上一条消息。"],
  tokenTitle: ["Access token", "访问令牌"],
  tokenDetail: [
    "Enter the token that this server was started with.",
    "请输入启动服务器时设置的令牌。",
  ],
};

export let language =
  localStorage.getItem("ferrule.language") ?? (navigator.language.startsWith("zh") ? "zh" : "en");

export function toggleLanguage() {
  language = language === "zh" ? "en" : "zh";
  localStorage.setItem("ferrule.language", language);
}

export function translate(key, value) {
  return STRINGS[key][language === "zh" ? 1 : 0].replace("{}", () => value);
}
