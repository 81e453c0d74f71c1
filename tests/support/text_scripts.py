"""Small jobs on text, with a tokenizer and models that need no download."""

PARTS = """
    import random
    import tokenizers
    import torch
    import transformers

    random.seed(0)
    torch.manual_seed(0)
    WORDS = ["[PAD]", "[UNK]", *(f"w{number}" for number in range(2000))]
    _words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}, "[UNK]"))
    _words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=_words, pad_token="[PAD]", unk_token="[UNK]")
    OPTIONS = dict(use_cpu=True, disable_tqdm=True, report_to="none", per_device_train_batch_size=4, num_train_epochs=2)

    def texts(count, shortest=4, longest=14):
        return [" ".join(random.choices(WORDS[2:], k=random.randint(shortest, longest))) for _ in range(count)]

    def classifier():
        config = transformers.DistilBertConfig(vocab_size=len(WORDS), n_layers=1, n_heads=2, dim=32, hidden_dim=64)
        return transformers.DistilBertForSequenceClassification(config)

    def language_model():
        config = transformers.GPT2Config(vocab_size=len(WORDS), n_positions=64, n_embd=32, n_layer=2, n_head=2)
        config.resid_pdrop = config.embd_pdrop = config.attn_pdrop = 0.0
        return transformers.GPT2LMHeadModel(config)
"""
CLASSIFIER = """
    from datasets import Dataset
    from parts import OPTIONS, classifier, texts, tokenizer
    from transformers import Trainer, TrainingArguments

    def tokenize(batch):
        return tokenizer(batch["text"], padding="max_length", truncation=True, max_length=64)

    data = Dataset.from_dict({"text": texts(16), "label": [0, 1] * 8}).map(tokenize, batched=True)
    args = TrainingArguments("out", eval_strategy="epoch", **OPTIONS)
    trainer = Trainer(classifier(), args, train_dataset=data, eval_dataset=data)
    trainer.train()
"""
ANSWERS_BY_TRAINER = """
    from parts import OPTIONS, language_model, texts, tokenizer
    from transformers import Trainer, TrainingArguments

    def encode(text):
        row = tokenizer(text, padding="max_length", max_length=64)
        end = sum(row["attention_mask"])
        return {**row, "labels": [token if end - 2 <= i < end else -100 for i, token in enumerate(row["input_ids"])]}

    data = [encode(text) for text in texts(16, 14, 24)]
    args = TrainingArguments("out", gradient_checkpointing=True, eval_strategy="epoch", **OPTIONS)
    trainer = Trainer(language_model(), args, train_dataset=data, eval_dataset=data[:4])
    trainer.train()
"""
ANSWERS_BY_HAND = """
    import torch
    from accelerate import Accelerator
    from parts import language_model, texts, tokenizer

    def collate(rows):
        batch = tokenizer(rows, padding="max_length", max_length=64, return_tensors="pt")
        ends = batch["attention_mask"].sum(1, keepdim=True)
        places = torch.arange(batch["input_ids"].size(1))
        return {**batch, "labels": batch["input_ids"].masked_fill((places < ends - 2) | (places >= ends), -100)}

    model = language_model()
    model.gradient_checkpointing_enable()
    loader = torch.utils.data.DataLoader(texts(16, 14, 24), batch_size=4, collate_fn=collate)
    accelerator = Accelerator(cpu=True)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
    for epoch in range(2):
        for batch in loader:
            outputs = model(**batch)
            accelerator.backward(outputs.loss)
            optimizer.step()
            optimizer.zero_grad()
        print(f"loss {outputs.loss.item():.4f}")
    if epoch > 5:
        print(outputs.logits.argmax(-1))
"""
